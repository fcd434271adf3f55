agent:
  contdisc: false
  dyn:
    rssm:
      classes: 16
  enc:
    simple:
      strided: true
  horizon: 100
env:
  dmc:
    repeat: 2
    shadows: false
task: atari100k_pong
