title: "CtrlAttack: black-box queries"
models: [draganything-small]
settings:
  attacks: [ctrl-black]
grid:
  queries: [8, 16, 32, 64]
