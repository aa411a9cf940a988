version: "2"
linters:
  default: standard
  enable:
    - lll
  settings:
    lll:
      line-length: 120
      tab-width: 4
  exclusions:
    rules:
      - path: _test\.go$
        linters: [lll]
