//go:build !unix

package etcdutil

import "errors"

// readLocalOwner returns one owner for all files: on Windows they inherit their directory's access control list.
func readLocalOwner(string) (fileOwner, error) { return fileOwner{}, nil }

func changeLocalOwner(string, fileOwner) error { return errors.ErrUnsupported }
