version: "2"

run:
  build-tags: [matrix]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - forbidigo
    - gocritic
    - misspell
    - nolintlint
    - revive
    - rowserrcheck
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    forbidigo:
      forbid:
        - pattern: ^(fmt\.Print.*|print|println)$
          msg: the library reports through events
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling
    rules:
      - path: (^examples/|^internal/testing/e2e/|_test\.go$)
        linters: [forbidigo]
      # Archives accept X25519 keys, which age has deprecated, so the tests cover them.
      - path: _test\.go$
        linters: [staticcheck]
        text: 'SA1019: filippo.io/age\.(Generate|Parse)?X25519'

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
