// Command writer locks a volume as a database would, and detects a second
// writer. It appends its name to DIR/log, after the word "overlap" if another
// writer is running. The lab's nodes share a kernel, so a file lock spans them all.
//
//	writer DIR NAME
package main

import (
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: writer DIR NAME")
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	file, err := os.OpenFile(filepath.Join(os.Args[1], "log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		log.Fatal(err)
	}
	line := os.Args[2]
	if syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
		line = "overlap " + line
	}
	if _, err := fmt.Fprintln(file, line); err != nil {
		log.Fatal(err)
	}
	<-stop
	_ = file.Close()
}
