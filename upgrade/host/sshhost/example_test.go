package sshhost_test

import (
	"context"
	"fmt"
	"log"

	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

// This logs in as "ssh cp1" does, with the user, keys and jump hosts of ~/.ssh/config.
func Example() {
	ctx := context.Background()
	connect, err := sshhost.Login{}.Connector(ctx, "cp1")
	if err != nil {
		log.Fatal(err)
	}
	node := sshhost.New(connect, sshhost.Options{Sudo: true})
	defer node.Close()

	version, err := node.Run(ctx, host.Command{Path: "kubeadm", Args: []string{"version", "-o", "short"}})
	fmt.Println(string(version), err)
}

// This logs in through a jump host that ~/.ssh/config does not name. Both must be in known_hosts.
func ExampleLogin() {
	ctx, login := context.Background(), sshhost.Login{User: "admin"}
	connect, err := login.Connector(ctx, "bastion.example.com")
	if err != nil {
		log.Fatal(err)
	}
	bastion := sshhost.New(connect, sshhost.Options{})
	login.Dial = bastion.Dial
	if connect, err = login.Connector(ctx, "cp1.example.com"); err != nil {
		log.Fatal(err)
	}
	node := sshhost.New(connect, sshhost.Options{Sudo: true})
	defer bastion.Close()
	defer node.Close()

	version, err := node.Run(ctx, host.Command{Path: "kubeadm", Args: []string{"version", "-o", "short"}})
	fmt.Println(string(version), err)
}
