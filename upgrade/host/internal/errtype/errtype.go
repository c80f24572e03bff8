// Package errtype tests the types in an error's tree.
package errtype

import "errors"

// Has is [errors.AsType] without the value, for use within an expression.
func Has[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
