// Command coredns stands in for CoreDNS. It passes the probes of kubeadm's add-on and resolves nothing.
package main

import (
	"log"
	"net/http"
)

func main() {
	ok := http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	go func() { log.Fatal(http.ListenAndServe(":8080", ok)) }()
	log.Fatal(http.ListenAndServe(":8181", ok))
}
