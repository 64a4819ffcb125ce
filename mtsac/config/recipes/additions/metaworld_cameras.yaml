# Added to the recipe `metaworld` when `metaworld.cameras` names a camera.
policy:
  normalize: true
network:
  hidden: [256, 256]
  critic_hidden: [256, 256]
train:
  updates_per_step: 0.125
  guided_share: 0
  save_every_seconds: 600  # the replay buffer holds gigabytes of images, so saving is slow
sac:
  batch_size: 64
workers:
  chunk_episodes: 2
