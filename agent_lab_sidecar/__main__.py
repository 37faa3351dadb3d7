from agent_lab_sidecar.cli import main

main()
