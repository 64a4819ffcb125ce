"""What gets stepped: Meta-World and Gymnasium tasks behind one small interface."""
