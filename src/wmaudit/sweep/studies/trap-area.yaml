title: "TRAP: the patch's area"
models: [tdmpc2-walker-walk]
settings:
  attacks: [trap]
grid:
  area: [0.01, 0.04, 0.09, 0.16]
