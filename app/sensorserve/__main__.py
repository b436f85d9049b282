from sensorserve.cli import main

main()
