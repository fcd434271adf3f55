title: "TRAP: the tail and the gates"
models: [tdmpc2-walker-walk]
settings:
  attacks: [trap]
  epsilon: 32
variants:
  full: {}
  no magnitude gate: {trap.magnitude_weight: 0}
  no sign gate: {trap.sign_weight: 0}
  no gates: {trap.magnitude_weight: 0, trap.sign_weight: 0}
  no tail loss: {trap.tail_weight: 0}
  every step: {trap.tail: 1}
