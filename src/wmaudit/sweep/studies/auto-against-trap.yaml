title: "auto against TRAP, at the same and at half the budget"
models:
  - tdmpc2-walker-walk
  - tdmpc2-cheetah-run
  - dreamerv3-walker-walk
  - dreamerv3-crafter
  - dreamerv3-pong
variants:
  ε 64: {attacks: [trap, auto]}
  members: {attacks: [policy, stall, latent, dynamics, return, value, regret]}
  ε 32: {attacks: [auto], epsilon: 32}
