"""Networks, observation features, snapshots, and the policy that acts on them."""
