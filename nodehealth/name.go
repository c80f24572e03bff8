package nodehealth

import "github.com/quorate-go/quorate/internal/kubeutil"

// ParseName normalizes a node name from user input. It accepts upper case, quotes, a
// trailing newline and kubectl's "node/NAME". The steps accept only exact names.
func ParseName(text string) (string, error) {
	name := kubeutil.NormalizeName(text)
	if kubeutil.ValidateNodeName(name) != nil {
		return "", kubeutil.ValidateNodeName(text)
	}
	return name, nil
}
