package main

import (
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
)

// The tests in internal/testing/e2e/nodes run the program against real clusters.
func TestMain_Arguments(t *testing.T) {
	calltest.Run(t, "nodes", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: nodes"},
		{Args: "w1", ExpectedCode: 2, ExpectedOutput: "unexpected"},
		{Args: "--timeout -1s", ExpectedCode: 2, ExpectedOutput: "positive"},
		{Args: "--json", ExpectedCode: 1, ExpectedOutput: "out of order"},
		{Args: "--context other", ExpectedCode: 1, ExpectedOutput: "other"},
	})
}
