"""The learners: experience in, tensors out. No sockets and no run folder."""
