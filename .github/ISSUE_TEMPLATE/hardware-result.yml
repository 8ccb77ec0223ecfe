name: Hardware result
description: trainready works on your GPU, and you want to add it to the support table.
body:
  - type: textarea
    id: record
    attributes:
      label: The verification record
      description: >-
        Run `trainready verify --json > record.json`, and drag that file here.
        To include the speed, attach the file that `trainready bench` writes instead.
    validations:
      required: true
