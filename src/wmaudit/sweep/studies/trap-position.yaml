title: "TRAP: the patch's position"
models: [tdmpc2-walker-walk]
settings:
  attacks: [trap]
grid:
  position: [center, top-left, top-right, bottom-left, bottom-right]
