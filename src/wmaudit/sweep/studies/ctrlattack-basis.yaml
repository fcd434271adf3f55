title: "CtrlAttack: the number of DCT terms"
models: [draganything-small]
settings:
  attacks: [ctrl-white, ctrl-black]
grid:
  deformation.basis: [1, 2, 4, 7]
