title: "CtrlAttack: coupling and integration"
models: [draganything-small]
settings:
  attacks: [ctrl-white, ctrl-black]
variants:
  full: {}
  no coupling: {deformation.coupled: false}
  no integration: {deformation.integrated: false}
