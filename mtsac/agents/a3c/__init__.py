"""A3C (Mnih et al., 2016): workers compute gradients on their own episodes, and the learner applies the gradients."""
