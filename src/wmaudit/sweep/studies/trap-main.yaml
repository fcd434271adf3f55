title: "TRAP, Table 1: return under a random and a fitted patch"
# Each cell's own report has the latent distances and the rank transitions.
# table.csv has the time that each condition took.
models:
  - tdmpc2-walker-walk
  - tdmpc2-cheetah-run
  - dreamerv3-walker-walk
  - dreamerv3-crafter
  - dreamerv3-pong
settings:
  attacks: [trap]
