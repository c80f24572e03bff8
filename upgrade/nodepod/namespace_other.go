//go:build !linux

package nodepod

import (
	"runtime"

	"github.com/quorate-go/quorate/upgrade"
)

func checkNamespaces() error { return upgrade.BadInput("NewHost requires Linux, got %s", runtime.GOOS) }

func enterNode(func() error) error { return checkNamespaces() }
