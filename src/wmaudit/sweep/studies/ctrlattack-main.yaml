title: "CtrlAttack, Table 1: four victims, white and black box"
models: [moft-small, draganything-small, sgi2v-small, anyi2v-small]
settings:
  attacks: [ctrl-white, ctrl-black]
  limit: 100
  queries: 16
