from cfg_policy.cli.main import main

main()
