"""What collectors are asked for, and how it reaches the learner."""
