version: "2"
run:
  build-tags: [soak]
linters:
  default: standard
  enable:
    - gochecknoglobals # no mutable package state; sentinel errors and compiled patterns pass
    - gochecknoinits
    - misspell
    - nolintlint
    - reassign
    - revive
    - unconvert
    - unparam
    - wastedassign
  settings:
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: var-naming
          arguments: [[], [], [{skipPackageNameChecks: true, skipPackageNameCollisionWithGoStd: true}]]
        - name: receiver-naming
        - name: unreachable-code
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
