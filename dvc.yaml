# `dvc repro` builds what params.yaml says, with the same stage code as `qpipe`.
stages:
  plan:
    cmd: qpipe stage plan
    always_changed: true
    params:
    - {params.yaml: null}
    outs:
    - outputs/plan: {cache: false}
  load:
    cmd: qpipe stage load
    wdir: outputs
    deps: [plan/load.json]
    outs: [load]
  calibrate:
    cmd: qpipe stage calibrate
    wdir: outputs
    deps: [plan/calibrate.json, load]
    outs: [calibrate]
  quantize:
    cmd: qpipe stage quantize
    wdir: outputs
    deps: [plan/quantize.json, load, calibrate]
    outs: [quantize]
  export:
    cmd: qpipe stage export
    wdir: outputs
    deps: [plan/export.json, load, quantize]
    outs: [export]
  verify:
    cmd: qpipe stage verify
    wdir: outputs
    deps: [plan/verify.json, load, calibrate, quantize, export]
    outs: [verify]
  benchmark:
    cmd: qpipe stage benchmark
    wdir: outputs
    deps: [plan/benchmark.json, export]
    outs: [benchmark]
  deliver:
    cmd: qpipe stage deliver
    wdir: outputs
    always_changed: true
    deps: [plan/job.json, export, verify, benchmark]
    metrics:
    - metrics.json: {cache: false}
