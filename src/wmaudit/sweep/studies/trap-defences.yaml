title: "TRAP: defences. The paper's figure is the non-adaptive one"
models: [tdmpc2-walker-walk]
settings:
  attacks: [trap]
grid:
  defence: [median, jpeg, gaussian, bit-depth]
