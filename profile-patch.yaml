- insert:
    - id: agent-lab
      name: ./host/index.mjs
