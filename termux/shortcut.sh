#!/data/data/com.termux/files/usr/bin/bash
# A Termux:Widget shortcut, which install.sh copies to ~/.shortcuts/mobile-llm. Add a model or flags to the next line.
mobile-llm chat && exit

status=$?
read -r -p "If mobile-llm did not start, run termux/install.sh again. Press Enter to close. "
exit "$status"
