package main

import "github.com/spf13/cobra"

func addCompletionExamples(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	completion, _, err := root.Find([]string{"completion"})
	cobra.CheckErr(err)
	completion.Example = `  source <(ib-agent completion bash)
  ib-agent completion fish | source`
}
