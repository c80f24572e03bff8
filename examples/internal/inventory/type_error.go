package inventory

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// These match the messages of a [yaml.TypeError] that end with a Go type.
var (
	unknownKeyMessage = regexp.MustCompile(`(?s)^(line \d+): field (.*) not found in type (\S+)$`)
	wrongTypeMessage  = regexp.MustCompile(`(?s)^(line \d+): cannot unmarshal .* into (\[\])?(\S+)$`)
)

// rewriteTypeError replaces the Go types in an error from decoding into root with the keys that those types accept.
func rewriteTypeError(err error, root reflect.Type) error {
	typeError, isTypeError := errors.AsType[*yaml.TypeError](err)
	if !isTypeError {
		return err
	}
	keysByType := map[string]string{}
	collectKeys(root, keysByType)
	var errs []error
	for _, message := range typeError.Errors {
		if match := unknownKeyMessage.FindStringSubmatch(message); match != nil && keysByType[match[3]] != "" {
			message = fmt.Sprintf("%s: unknown key %q; expected one of %s", match[1], match[2], keysByType[match[3]])
		} else if match := wrongTypeMessage.FindStringSubmatch(message); match != nil && keysByType[match[3]] != "" {
			expected := "a mapping"
			if match[2] != "" {
				expected = "a list of mappings"
			}
			message = fmt.Sprintf("%s: expected %s with the keys %s", match[1], expected, keysByType[match[3]])
		}
		errs = append(errs, errors.New(message))
	}
	return errors.Join(errs...)
}

// collectKeys records the YAML keys of t and of each struct in it, for the structs that this package declares.
func collectKeys(t reflect.Type, keysByType map[string]string) {
	switch {
	case t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice:
		collectKeys(t.Elem(), keysByType)
	case t.Kind() == reflect.Struct && t.PkgPath() == reflect.TypeFor[File]().PkgPath():
		var keys []string
		for field := range t.Fields() {
			keys = append(keys, cmp.Or(field.Tag.Get("yaml"), strings.ToLower(field.Name)))
			collectKeys(field.Type, keysByType)
		}
		keysByType[t.String()] = strings.Join(keys, ", ")
	}
}
