//go:build !linux

package testutil

import "syscall"

// NewParentDeathAttributes returns nil, because only Linux has a parent-death signal.
func NewParentDeathAttributes() *syscall.SysProcAttr { return nil }
