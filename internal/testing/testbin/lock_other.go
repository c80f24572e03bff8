//go:build !unix

package testbin

import (
	"errors"
	"os"
)

func lockFile(*os.File) error { return errors.New("tests that run programs need a Unix system") }
