#!/data/data/com.termux/files/usr/bin/bash
# Termux runs this on a file that is shared with it, as ~/bin/termux-file-editor. Add a model or flags to the next line.
mobile-llm chat --file "$1" && exit

status=$?
read -r -p "Press Enter to close. "
exit "$status"
