package main

import (
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
)

// The tests in internal/testing/e2e/nodes run the program against real clusters.
func TestMain_Arguments(t *testing.T) {
	calltest.Run(t, "failover", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: failover"},
		{Args: "w1", ExpectedCode: 2, ExpectedOutput: "unexpected"},
		{Args: "--is-off ./missing", ExpectedCode: 2, ExpectedOutput: "./missing"},
		{Args: "--is-off=", ExpectedCode: 2, ExpectedOutput: "one program"},
		{Args: "--fencers missing.yaml", ExpectedCode: 2, ExpectedOutput: "missing.yaml"},
		{Args: "--fencers f --is-off true", ExpectedCode: 2, ExpectedOutput: "either"},
		{Args: "--power-off --is-off true", ExpectedCode: 2, ExpectedOutput: "requires --fencers"},
		{Args: "--self-test", ExpectedCode: 2, ExpectedOutput: "requires --fencers"},
		{Args: "--json", ExpectedCode: 2, ExpectedOutput: "requires --self-test"},
		{Args: "--metrics-address 9090", ExpectedCode: 2, ExpectedOutput: "host:port"},
		{Args: "--grace 0s", ExpectedCode: 2, ExpectedOutput: "positive"},
		{Args: "--brake-percent 101", ExpectedCode: 2, ExpectedOutput: "got 101"},
		{Args: "--delete-after -1h", ExpectedCode: 2, ExpectedOutput: "negative"},
		{Args: "--self W_1", ExpectedCode: 2, ExpectedOutput: "invalid node name"},
		{Args: "--self 'node/W1' --grace '1m'", ExpectedCode: 1, ExpectedOutput: "out of order"},
		{Args: "--dry-run", ExpectedCode: 1, ExpectedOutput: "out of order"},
	})
}
