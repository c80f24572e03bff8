//go:build !linux

package atomicfile

import (
	"errors"
	"os"
)

func openAnonymousFile(string) (*os.File, error) { return nil, errors.ErrUnsupported }

func linkAnonymousFile(*os.File, string) error { return errors.ErrUnsupported }
