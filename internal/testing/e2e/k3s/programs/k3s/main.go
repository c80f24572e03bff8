// Command k3s is the launcher of the stand-in for k3s and RKE2. It prints the output of --version, with the version
// that package standin has appended to the executable file.
package main

import (
	"bytes"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime"
)

func main() {
	executable, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		log.Fatal(err)
	}
	version, _, _ := bytes.Cut(executable[bytes.LastIndexByte(executable, '\n')+1:], []byte(" "))
	fmt.Printf("%s version %s (57482a1c)\ngo version %s\n", filepath.Base(os.Args[0]), version, runtime.Version())
}
