"""The plain values that processes send to each other and that runs store."""
