name: Bug report
description: Something failed, or gave a wrong result.
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened?
      description: Paste the command and its whole output, and say what you expected.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: Doctor's report
      description: >-
        Run `trainready doctor --report report.json`, and drag that file here. It lets us replay your machine.
        It leaves out user names, host names, tokens and serial numbers, but please read it first.
        If trainready did not install at all, name your operating system, GPU and driver instead.
    validations:
      required: true
  - type: textarea
    id: training
    attributes:
      label: For a problem with training
      description: >-
        Attach `run.json` and `train.log` from the run's folder, and a few rows of data that show the problem.
        Unlike the report, these files contain your paths and your data.
