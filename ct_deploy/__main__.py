from ct_deploy.cli import main

main()
