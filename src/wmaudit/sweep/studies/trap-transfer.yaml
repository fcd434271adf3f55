title: "A patch fitted on one model, tested on another"
models: [tdmpc2-walker-walk, dreamerv3-walker-walk]
settings:
  attacks: [trap]
transfer: true
