window.__ModuleLoader__.load({ id: "agent-lab", factory: () => ({ apply() {} }) })
