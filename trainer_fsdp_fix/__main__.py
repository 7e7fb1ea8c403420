from trainer_fsdp_fix.cli.main import main

main()
