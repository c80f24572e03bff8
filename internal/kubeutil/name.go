package kubeutil

import (
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// NormalizeName trims and lower-cases text, and removes kubectl's "node/" prefix. The result may still be invalid.
func NormalizeName(text string) string {
	name := strings.ToLower(textutil.Trim(text))
	if kind, rest, _ := strings.Cut(name, "/"); rest != "" && (kind == "node" || kind == "nodes") {
		return rest
	}
	return name
}

// ValidateNodeName rejects a name that is not a DNS subdomain, and suggests the normalized name if that is valid.
func ValidateNodeName(node string) error {
	switch {
	case len(node) > 2*validation.DNS1123SubdomainMaxLength: // Too long to normalize into a valid name.
	case len(validation.IsDNS1123Subdomain(node)) == 0:
		return nil
	case len(validation.IsDNS1123Subdomain(NormalizeName(node))) == 0:
		return upgrade.BadInput("invalid node name %q: use %s", node, NormalizeName(node))
	}
	return upgrade.BadInput(
		"invalid node name %.260q: must be 1 to 253 lower-case letters, digits, dots and dashes", node)
}
