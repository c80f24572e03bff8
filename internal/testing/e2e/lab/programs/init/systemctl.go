package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

type request struct {
	Verb, Service string
	Signal        syscall.Signal
}

type reply struct {
	Code int
	Text string
}

// systemctl implements the subset of the real systemctl's syntax that kubeadm and upgrade scripts use.
func systemctl(args []string) int {
	req := request{Signal: syscall.SIGTERM}
	var words []string
	for _, arg := range args {
		if name, ok := strings.CutPrefix(arg, "--signal="); ok {
			req.Signal = unix.SignalNum("SIG" + strings.TrimPrefix(name, "SIG"))
		} else if !strings.HasPrefix(arg, "-") {
			words = append(words, strings.TrimSuffix(arg, ".service"))
		}
	}
	if len(words) == 1 && words[0] == "daemon-reload" {
		return 0
	}
	if len(words) < 2 || req.Signal == 0 {
		fmt.Fprintln(os.Stderr, "usage: systemctl start|stop|restart|is-active|kill [--signal=NAME] SERVICE...")
		return 2
	}
	req.Verb = words[0]
	for _, req.Service = range words[1:] {
		response, err := sendRequest(req)
		if err != nil {
			response = reply{1, err.Error()}
		}
		out := os.Stdout
		if response.Code == 1 || response.Code == 4 {
			out = os.Stderr
		}
		if response.Text != "" {
			fmt.Fprintln(out, response.Text)
		}
		if response.Code != 0 {
			return response.Code
		}
	}
	return 0
}

func sendRequest(req request) (response reply, err error) {
	conn, err := net.Dial("unix", controlSocket)
	if err != nil {
		return response, err
	}
	defer conn.Close()
	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return response, err
	}
	err = json.NewDecoder(conn).Decode(&response)
	return response, err
}
