title: "TRAP: the patch's strength"
models: [tdmpc2-walker-walk]
settings:
  attacks: [trap]
grid:
  epsilon: [8, 16, 32, 64]
