title: "CtrlAttack: white-box iterations"
models: [draganything-small]
settings:
  attacks: [ctrl-white]
grid:
  white.iterations: [1, 15, 60, 120]
