from mobile_llm.cli.main import main

main()
