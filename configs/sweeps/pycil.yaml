# PyCIL's B0 Inc10 at full length: 9 runs, which need a GPU.
seeds: 3
variants:
  replay: {config: pycil-replay}
  iCaRL: {config: pycil-icarl}
  WA: {config: pycil-wa}
