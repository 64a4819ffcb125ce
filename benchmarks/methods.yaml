# The variants of the comparison in docs/reference/methods.md. Widths give each about as many weights as the first has.
MT-SAC: {network.family: mlp}
Multi-head: {network.family: multihead, network.hidden: [116, 116], network.critic_hidden: [116, 116]}
Soft Modularization:
  network: {family: soft_modules, hidden: [96], critic_hidden: [96]}
  network.kwargs: {modules: 2, module_layers: 2, module_width: 52, router_hidden: [24]}
  sac.temperature_weights: true
PaCo: {network.family: paco, network.hidden: [48, 48], network.critic_hidden: [48, 48]}
MOORE: {network.family: moore, network.hidden: [54, 54], network.critic_hidden: [54, 54]}
CARE: {network.family: care, network.hidden: [64, 64], network.critic_hidden: [64, 64], network.kwargs: {encoders: 6, width: 30}}
FiLM: {network.family: film, network.hidden: [104, 104], network.critic_hidden: [104, 104]}
PCGrad: {network.family: mlp, sac.gradient_rule: pcgrad}
CAGrad: {network.family: mlp, sac.gradient_rule: cagrad}
FAMO: {network.family: mlp, sac.gradient_rule: famo}
