# yaml-language-server: $schema=../schema/suite.schema.json
#
# Without an API key:  agent-lab run examples/suite.yml --recorded-model
# With a live model:   agent-lab run examples/suite.yml
name: agent-lab/example
repeats: 3
budget: {tokens: 2000000, minutes: 60}
baseline: current
variants:
  current: {provider: deepseek-official, model: deepseek-flash, effort: high}
  next: {provider: deepseek-official, model: deepseek-v4-pro, effort: off}
tasks:
  fix-add:
    prompt: Fix add_numbers() in calc.py so that check.sh passes.
    workspace: fix-add
    checks:
      - {type: command, run: sh check.sh, protect: [check.sh]}
      - {type: changed-files, allow: [calc.py], hard: true}
    recording: recordings/fix-add.json
  count-lines:
    prompt:
      - How many lines has colours.txt?
      - Write that number to count.txt.
    workspace: count-lines
    checks:
      - {type: file-contains, path: count.txt, text: "3"}
      - {type: max-tool-calls, max: 10}
    recording: recordings/count-lines.json
